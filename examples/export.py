"""Run a pruned model in onnxruntime, or else with torch alone: python examples/export.py"""

import argparse
import importlib.util
import tempfile
from pathlib import Path

import torch

import mno_ext as mno


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    model = mno.SeparableMNO(3, 16, 2, ranks=(4, 8, 8), width=16, depth=1).pruned(0.2)
    inputs = {"alpha": torch.randn(10, 3), "u": torch.randn(10, 16), "x": torch.rand(500, 2)}
    wanted = model.to(device)(**{name: values.to(device) for name, values in inputs.items()}).cpu()
    with tempfile.TemporaryDirectory() as folder:
        if importlib.util.find_spec("onnxscript"):  # pip install '.[export]'
            import onnxruntime

            mno.export(model, path := Path(folder, "model.onnx"))
            feed = {name: values.numpy() for name, values in inputs.items()}
            y = torch.from_numpy(onnxruntime.InferenceSession(path).run(["y"], feed)[0])
        else:
            mno.export(model, path := Path(folder, "model.pt2"))
            y = torch.export.load(path).module()(*inputs.values())
    print(f"{path.name} differs from the model by at most {(y - wanted).abs().max():.1e}")


if __name__ == "__main__":
    main()
