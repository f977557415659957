import argparse
import contextlib
import threading

from tools.gcs_fake import FakeGcs

parser = argparse.ArgumentParser(prog="python -m tools.gcs_fake", description="Serve a fake GCS on loopback.")
parser.add_argument("--port", type=int, default=0, help="a free one by default")

with FakeGcs(parser.parse_args().port) as fake, contextlib.suppress(KeyboardInterrupt):
    print(fake.url, flush=True)
    threading.Event().wait()
