"""What agents act in. The config names the class to build."""
