"""Records a whole step, and replays it as one program with none of its Python."""
