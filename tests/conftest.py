pytest_plugins = ["hcq.mock.plugin"]
