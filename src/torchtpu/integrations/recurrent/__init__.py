"""The recurrences of hybrid models, each as one loop on the device."""
