import sys
from pathlib import Path

import tensorflow as tf

import torchrec_io as tio
from tests.features.expected import SPECS, describe
from tests.features.test_tfds import check_against_tfds
from tests.fixtures import generate
from tests.interop.images_with_tensorflow import compare_images
from tests.support import FIXTURES

folder = Path(sys.argv[1])
generate.write_specs(folder)
theirs = generate.describe(
    generate.parse(list(tf.data.TFRecordDataset(str(folder / "specs.tfrecord"))))
)
assert describe(tio.TFRecordDataset(folder / "specs.tfrecord", SPECS)[:]) == theirs

# Pillow cannot write these back as they were, so they pass through encoded.
images = dict.fromkeys(["jpeg", "gray", "deep_rgb"], tio.Fixed(bytes))
specs = {name: spec for name, spec in SPECS.items() if spec.key is None} | images
for compression in ("", "GZIP", "ZLIB"):
    with tio.TFRecordWriter(folder / "ours", specs, compression=compression) as writer:
        for sample in tio.TFRecordDataset(folder / "specs.tfrecord", specs):
            writer.write(sample)
    records = list(tf.data.TFRecordDataset(str(folder / "ours"), compression))
    assert generate.describe(generate.parse(records)) == theirs

generate.write_hashes(folder)
assert (folder / "hashes.json").read_text() == (FIXTURES / "hashes.json").read_text()

generate.write_tfds(folder, "rlds", *generate.data_sets()["rlds"])
check_against_tfds(folder / "rlds")
compare_images(folder)
print("agree")
