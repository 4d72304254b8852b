import pytest

from specjax.encoding import decode
from specjax.errors import CheckpointError

TEXT = "a café\r\n猫 🙂\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_each_documented_encoding_gives_the_same_text(encoding, mark):
    assert decode((mark + TEXT).encode(encoding), "a.txt", CheckpointError) == TEXT


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_another_encoding_is_refused_with_its_line(newline):
    with pytest.raises(CheckpointError, match=r"^a\.txt, line 3: this is not UTF-8"):
        decode(newline.join(["a", "b", "café"]).encode("cp1252"), "a.txt", CheckpointError)
