"""The commands, as wiring of the stages. They neither print nor exit."""
