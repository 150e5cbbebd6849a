"""Train a small speech recogniser with CTC, on FLAC with transcripts, bucketed by length.

    python examples/speech.py
    python examples/speech.py 'librispeech/train-*' --audio speech --text text

With no files, it writes a small data set of its own into the current folder, in which each letter
is a tone. It needs the extra `torchrec_io[audio]`.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor, nn

import torchrec_io as tio

RATE, WINDOW, HOP = 16_000, 400, 320
LETTERS = "_ 'abcdefghijklmnopqrstuvwxyz"  # The first is CTC's blank.


def write_tones(count: int = 256) -> list[Path]:
    rng, t = np.random.default_rng(0), np.arange(RATE // 10) / RATE
    with tio.TFRecordWriter("tones.tfrecord") as writer:
        for _ in range(count):
            letters = rng.integers(3, 9, rng.integers(2, 9))
            sound = np.concatenate([np.sin(3000 * n * t) * np.hanning(len(t)) for n in letters])
            sound = 0.5 * sound + 0.01 * rng.normal(size=len(sound))
            soundfile.write(flac := io.BytesIO(), sound, RATE, format="FLAC")
            writer.write({"speech": flac.getvalue(), "text": "".join(LETTERS[n] for n in letters)})
    return writer.paths


def spelled(text: bytes) -> Tensor:
    ids = [LETTERS.find(letter) for letter in text.decode().lower()]
    return torch.tensor([n for n in ids if n > 0], dtype=torch.int64)


class Recogniser(nn.Module):
    """Put your own model here. It gives log probabilities `[frames, B, letters]`."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.layers = nn.Sequential(
            nn.Conv1d(WINDOW // 2 + 1, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, len(LETTERS), 1)
        )

    def forward(self, sounds: Tensor) -> Tensor:
        spectra = sounds.stft(WINDOW, HOP, None, self.window, True, "constant", return_complex=True)
        return self.layers(spectra.abs().log1p()).permute(2, 0, 1).log_softmax(2)


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    features = {
        "speech": tio.Audio(sample_rate=RATE, key=args.audio),
        "letters": tio.Encoded(spelled, pad=0, key=args.text),
    }
    dataset = tio.TFRecordDataset(args.files or write_tones(), features, on_error="replace")
    lengths = dataset.lengths("speech")  # From the sounds' headers.
    budget = max(int(args.batch_seconds * RATE), int(lengths.max()))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    buckets = tio.BucketSampler(lengths, max_tokens=budget)
    loader = tio.Loader(dataset, batch_sampler=buckets, device=device)

    model = Recogniser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for epoch in range(args.epochs):
        losses, correct = [], 0
        for batch in loader:
            speech, letters = batch["speech"], batch["letters"]
            scores, frames = model(speech.to_padded(0)), speech.lengths // HOP + 1
            counts = letters.count_nonzero(1)
            loss = nn.functional.ctc_loss(scores, letters, frames, counts, zero_infinity=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            for best, n, truth in zip(scores.argmax(2).T, frames, letters, strict=True):
                heard = best[:n].unique_consecutive()
                correct += torch.equal(heard[heard > 0], truth[truth > 0])
        share = 100 * correct / len(dataset)
        print(f"epoch {epoch}: loss {torch.stack(losses).mean():.3f}, {share:.1f}% without a slip")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="?", help="a path, a glob or a URL")
    parser.add_argument("--audio", default="speech", help="the feature with the encoded sound")
    parser.add_argument("--text", default="text", help="the feature with the transcript")
    parser.add_argument("--batch-seconds", type=float, default=8, help="of sound, with padding")
    parser.add_argument("--epochs", type=int, default=8)
    try:
        main(parser.parse_args())
    except (tio.TFRecordError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
