"""Values as text, as JSON and as other numbers."""
