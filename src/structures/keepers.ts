// A keeper is the code by which the collector frees one kind of key, and it registers itself when it is imported.
// Any process may find any kind in the collector's index, so each entry point imports this file.
import '../collections/keeper';
import './counter/keeper';
import './object/keeper';
import './string/keeper';
