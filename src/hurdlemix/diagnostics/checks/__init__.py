"""The model checks, one subject per module. Each check yields `CheckResult`s."""
