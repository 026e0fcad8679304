"""What the child of the Cinder adapter takes out of its messages."""

import mock

from capacity.drivers.cinder.child import masking


def test_a_calls_first_secret_stays_hidden_when_its_second_makes_older_ones_go():
    with mock.patch.object(masking, "_MAX_SECRETS", 8):
        for call in range(30):
            secrets = [f"first-{call}", f"second-{call}"]
            masking.hide(secrets)
            assert masking.masked(" ".join(secrets)) == "*** ***"
        assert masking.masked("first-0") == "first-0"
