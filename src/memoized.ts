const MAX_REMEMBERED = 1000;
const MAX_NAME_LENGTH = 100;

/**
 * Caches the results of a function that takes a name, such as a command's. The cache has limits on the number and the
 * length of its names, because a client may send any number of made-up ones.
 */
export function memoized<Name extends string, Result>(
  compute: (name: Name) => Result,
): (name: Name) => Result {
  const known = new Map<Name, Result>();
  return (name) => {
    let result = known.get(name);
    if (result === undefined) {
      result = compute(name);
      if (known.size < MAX_REMEMBERED && name.length < MAX_NAME_LENGTH) known.set(name, result);
    }
    return result;
  };
}
