from pathlib import Path


def pytest_collection_modifyitems(config, items):
    """Time on real GPUs is short, so a run of the suite that names only those leaves out every test without them."""
    specs = config.getoption("hcq_devices")
    if not specs or any("mock:" in "".join(spec.lower().split()) for spec in specs):
        return

    def uses_them(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return parameters.get("hcq_spec") in specs or (
            "chip" in parameters and item.path.parent == Path(__file__).parent
        )

    config.hook.pytest_deselected(items=[item for item in items if not uses_them(item)])
    items[:] = filter(uses_them, items)
