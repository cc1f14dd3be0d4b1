"""The file tools. They run only in the sandbox, where this package is called `workspace_tools`."""
