"""The settings of each command. A bad combination is refused when the config is made."""
