import tiny
import torch
from torch.testing import assert_close

from training.models.fast.backends import without_kernels_per_shape


def test_a_model_computes_the_same_and_the_back_ends_return(model_folder):
    model = tiny.load_language_model(model_folder("neox"))
    ids = tiny.random_ids(40, 0)[None]
    with model.plain_attention():
        with without_kernels_per_shape(model.device, torch.float32):
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            logits = model.transformer(ids).logits
        assert_close(logits, model.transformer(ids).logits)
    assert torch.backends.mkldnn.enabled
    assert torch.backends.cuda.cudnn_sdp_enabled()
