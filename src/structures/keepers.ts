// Any process may meet any kind of key in an index, so each entry point loads all the keepers.
import '../collections/keeper';
import './counter/keeper';
import './object/keeper';
import './string/keeper';
