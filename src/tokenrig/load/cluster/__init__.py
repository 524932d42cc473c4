"""Workers on the nodes of a Ray cluster. Only `bridge` and `link` import Ray, in a process of their own."""
