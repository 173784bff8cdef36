"""From a trace to a plan. The passes touch no GPU and allocate nothing."""
