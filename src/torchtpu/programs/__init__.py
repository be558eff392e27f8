"""When segments compile, and the executables that are kept in memory."""
