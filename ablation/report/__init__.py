"""Tables, figures and pages, built from a study's stored files alone."""
