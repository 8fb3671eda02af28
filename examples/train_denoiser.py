"""Trains a stock PyTorch LSTM to take the noise out of slow waves, for stream_signal.c."""

import argparse

import torch
from safetensors.torch import save_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="where to save it, as safetensors")
    parser.add_argument("--updates", type=int, default=300)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = torch.nn.LSTM(1, 16, proj_size=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(arguments.updates):
        angles = torch.arange(40)[:, None, None] * 0.1 * torch.rand(32, 1) + 7 * torch.rand(32, 1)
        clean = 0.5 * angles.sin()
        loss = (model(clean + 0.3 * torch.randn_like(clean))[0] - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    save_file(model.state_dict(), arguments.file)


if __name__ == "__main__":
    main()
