# Leave nandiag on for a whole training run:  nandiag watch train.py --config configs/long-watch.yaml
# There is no `steps` and no `device`, so the script runs to its end on its own device.

out: runs/nandiag               # Somewhere that outlasts the job, with room for one checkpoint.
json: runs/nandiag-verdict.json # Written for every verdict. If it is missing, the job was killed.
html: runs/nandiag-verdict.html # The curves that led up to a fault.
# on-fault: skip                # Drop each bad update and train on, in place of stopping.
# keep-exit-code: true          # For a script that exits with a status of its own to be requeued.
# nproc: 8                      # One rank per GPU. Leave it out under torchrun.
