from harness.testing.contract import RuntimeContract


class TestPinnedAgents(RuntimeContract):
    pass
