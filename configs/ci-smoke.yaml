# A smoke job for CI:  nandiag run train.py --config configs/ci-smoke.yaml
# Every verdict but "clean" fails the job.

steps: 20               # Enough to get past GradScaler's first skipped updates.
device: cpu             # Also runs a script that was written only for CUDA.
out: nandiag-out        # Upload this folder when the job fails.
junit: nandiag.xml      # For the CI's page of test results.
verbose: true           # A log has room for every frame and note.
