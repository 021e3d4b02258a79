# The manual is installed without docs/dev and docs/examples. Drops their images from a page,
# and turns links to them into words.
s,!\[[^]]*\]\((docs/)?dev/[^)]*\)\n*,,g
s,\[([^]]*)\]\((docs/)?((dev|examples)/[^)#]*)[^)]*\),\1 (docs/\3 in the source),g
