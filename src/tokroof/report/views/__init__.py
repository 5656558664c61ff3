"""Each result as HTML: a headline, its figures, its charts, then its whole document."""
