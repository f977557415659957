import pickle
import sys

import pytest

from warmfs.runtime.propagation import exits


@pytest.mark.parametrize("status", [(), (0,), ("It has failed",)])
def test_the_wrapped_exit_is_no_method_of_a_class_that_holds_it(status):
    class Options:
        exit = sys.exit

    with pytest.raises(SystemExit) as raised:
        Options().exit(*status)
    assert raised.value.args == status


def test_the_wrapped_exit_and_the_original_both_pickle():
    assert sys.exit is not exits.exit
    assert pickle.loads(pickle.dumps([sys.exit, exits.exit])) == [sys.exit, exits.exit]
