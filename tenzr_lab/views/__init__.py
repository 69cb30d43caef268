"""Plain data in; text, HTML and graphs out."""
