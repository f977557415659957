"""Starting a thread, which Python may refuse or Ctrl-C interrupt."""

import threading


def try_to_start(thread: threading.Thread) -> bool:
    """False if there is no thread to be had, as in an interpreter that is exiting."""
    try:
        thread.start()
    except RuntimeError as error:
        if "release unlocked lock" in str(error) and error.__context__:
            raise error.__context__ from None  # A signal's exception broke the wait inside `start`.
        return False
    return True
