"""TensorBoard opens its event file anew for every event."""

import numpy as np
import pytest

pytestmark = pytest.mark.full


def test_a_scalar_after_a_large_event_takes_two_requests_and_no_download(warm_folder, proxy):
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(f"{warm_folder.url}/logs") as writer:
        writer.add_text("large", np.random.default_rng(0).bytes(1_500_000).hex())
        writer.flush()
        proxy.reset()
        for step in range(10):
            writer.add_scalar("loss", 1 / (step + 1), step)
            writer.flush()
        assert proxy.methods() == ["HEAD", "PUT"] * 10
        url = writer.file_writer.event_writer._file_name
    assert len(list(RawEventFileLoader(url).Load())) == 12
