import pickle
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 12), reason="sys.exit is wrapped only on Python 3.11")


@pytest.mark.parametrize("status", [(), (0,), ("It has failed",)])
def test_the_wrapped_exit_is_no_method_of_a_class_that_holds_it(status):
    class Options:
        exit = sys.exit

    with pytest.raises(SystemExit) as raised:
        Options().exit(*status)
    assert raised.value.args == status


def test_the_wrapped_exit_and_the_original_both_pickle():
    from warmfs.runtime.propagation import inferred_exits

    assert sys.exit is not inferred_exits.exit
    assert pickle.loads(pickle.dumps([sys.exit, inferred_exits.exit])) == [sys.exit, inferred_exits.exit]
