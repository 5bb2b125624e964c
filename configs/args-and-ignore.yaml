# The script's arguments, and non-finite values that are there on purpose:
#   nandiag run train.py --config configs/args-and-ignore.yaml

steps: 100

# What would follow `--`. Each word is passed on as it is typed here.
args: [--lr, 3e-4, --run-name, first try]

# Shell-style patterns on tensor names and layer paths. Quote one that starts with *.
# A value that reaches a differentiated loss or a gradient is a fault regardless.
ignore:
  - metrics             # This layer, and everything inside it.
  - "*.best_score"      # A buffer of this name, in any layer.
  - output*             # The model's outputs in evaluation.
