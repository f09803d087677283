"""The command. Only this package prints or exits, and it loads NumPy and Arrow only once there is work."""
