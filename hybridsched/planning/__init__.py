"""From a network to paths, layouts, cuts and tasks. Never touches an array or a device."""
