import { traitsOf } from '../commands/traits';
import type { Bytes } from '../redis/bytes';
import type { CommandWords } from '../redis/transport';
import { hashesBehindPatterns, undeclaredKeysOf } from './scripts/undeclared-keys';
import { peekScript } from './scripts/user-script';
import { argumentsOf, type Session } from './session';

/**
 * Keys in scope that a command reaches without naming them as keys, and could not if they were sharded. They are those
 * that a script does not declare, and in a transaction those behind the patterns of a SORT.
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
