"""From measurements of a site's own hardware to cost tables, and from those to new plans."""
