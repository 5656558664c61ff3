"""From a `Setup` to a `Deployment` and back to a command line. Each engine has a module."""
