import { traitsOf } from '../commands/traits';
import type { Bytes } from '../redis/bytes';
import type { CommandWords } from '../redis/transport';
import { hashesBehindPatterns, undeclaredKeysOf } from './scripts/undeclared-keys';
import { peekScript } from './scripts/user-script';
import { argumentsOf, type Session } from './session';

/**
 * The keys in scope that a command uses without naming them as keys, and that it could not use if they were sharded.
 * They are a script's undeclared keys, and in a transaction the hashes behind the patterns of a SORT.
 */
export function keysReachedBy(
  { relay, scope }: Session<unknown>,
  command: CommandWords,
  { isInTransaction = false } = {},
): Bytes[] {
  if (isInTransaction && traitsOf(command.name).isSort) {
    return hashesBehindPatterns(argumentsOf(command)).filter((key) => scope.includes(key));
  }
  const reading = peekScript(relay, command)?.reading;
  return reading ? undeclaredKeysOf(reading, command.args, scope) : [];
}
