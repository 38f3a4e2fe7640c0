"""Works out which programs a shell script would start, and with what. It runs nothing and writes nothing."""
