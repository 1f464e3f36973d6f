"""The expected ids were recorded on TensorFlow 1.15.5."""

import pytest

from inputfns.compat.text import VocabularyProcessor
from tests.helpers import refused

TEXTS = ["The cat's well-known, 3.5 NASA_x été!", "b a b c a b", "HTMLParser e.g. I'M", "z y z y"]
IDS = {
    0: [[1, 2, 3, 4, 5, 6], [9, 10, 9, 11, 10, 9], [12, 13, 14, 15, 16, 0], [17, 18, 17, 18, 0, 0]],
    1: [[0] * 6, [1, 2, 1, 0, 2, 1], [0] * 6, [4, 3, 4, 3, 0, 0]],
}


@pytest.mark.parametrize("least", IDS)
def test_words_get_contribs_ids_and_keep_them(least, tmp_path):
    processor = VocabularyProcessor(6, least)
    assert [each.tolist() for each in processor.fit_transform(TEXTS)] == IDS[least]
    assert next(processor.reverse(IDS[least][3:])) == "z y z y <UNK> <UNK>"
    processor.save(tmp_path / "words")
    restored = VocabularyProcessor.restore(tmp_path / "words")
    assert [each.tolist() for each in restored.transform(TEXTS)] == IDS[least]
    (tmp_path / "old").write_bytes(b"\x80\x03ctensorflow")
    with refused("wrote a pickle"):
        VocabularyProcessor.restore(tmp_path / "old")
