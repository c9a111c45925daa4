const MAX_REMEMBERED = 1000;
const MAX_NAME_LENGTH = 100;

/**
 * Remembers the results of a function of a name, such as a command's. A client may send any number of made-up names, so only
 * the first short ones are remembered.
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
