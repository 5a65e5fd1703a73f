import pytest

from slotrae.errors import ModelError
from slotrae.runtime.extras import require_extra


def test_import_error_names_feature_module_and_install_command():
    expected = r"^FID needs the eval extra \(No module named 'absent'\); .*pip install '\.\[eval\]'$"
    with pytest.raises(ModelError, match=expected), require_extra("eval", "FID", ModelError):
        raise ModuleNotFoundError("No module named 'absent'")
