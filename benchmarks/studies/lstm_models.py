"""Two whole LSTM models, written with stock PyTorch. The tests use them too."""

from torch import Tensor, nn


class Crnn(nn.Module):
    """Reads a line of text: convolutions, and then two bidirectional layers along the line."""

    input_shape = (8, 1, 32, 256)

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, 2, 1), nn.GELU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.GELU()),
            *(nn.Conv2d(32, 64, 3, (2, 1), 1), nn.GELU()),
        )
        self.lstm = nn.LSTM(256, 256, 2, bidirectional=True)
        self.classes = nn.Linear(512, 96)

    def forward(self, images: Tensor) -> Tensor:
        columns = self.features(images).flatten(1, 2).permute(2, 0, 1)
        return self.classes(self.lstm(columns)[0])


class _Path(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 128, batch_first=True, bidirectional=True)
        self.narrow = nn.Linear(256, 64)
        self.norm = nn.LayerNorm(64)

    def forward(self, x: Tensor) -> Tensor:
        """Along the inner of two time axes, which it then swaps."""
        y = self.norm(self.narrow(self.lstm(x.flatten(0, 1))[0]))
        return (x + y.view(x.shape)).transpose(1, 2)


class DualPathSeparator(nn.Module):
    """Parts a waveform into two voices, with LSTMs within and across chunks of 50 frames."""

    input_shape = (1, 1, 16008)

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Conv1d(1, 64, 16, 8)
        self.paths = nn.Sequential(*(_Path() for _ in range(4)))
        self.masks = nn.Linear(64, 128)
        self.decoder = nn.ConvTranspose1d(64, 1, 16, 8)

    def forward(self, waveform: Tensor) -> Tensor:
        frames = self.encoder(waveform)
        masks = self.masks(self.paths(frames.mT.unflatten(1, (-1, 50)))).flatten(1, 2).sigmoid()
        voices = masks.mT.unflatten(1, (2, 64)) * frames[:, None]
        return self.decoder(voices.flatten(0, 1)).view(len(waveform), 2, -1)
