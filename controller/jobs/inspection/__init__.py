"""Says what each layer was doing at a past step: `--mode=inspect`.

- `inspecting` replays the steps, measures them and returns the report.
- `figures` reduces a step's outputs, gradients and weights to a few numbers for each layer.
- `evidence` gathers those over the steps. `findings` and `rates` read the faults of training from
  it, each as a `finding`.
- `board` writes the curves and the histograms for TensorBoard.
"""
