from harness.testing import RuntimeContract


class TestPinnedAgents(RuntimeContract):
    pass
