VERSION = "cpu@1"
