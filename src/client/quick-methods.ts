import { COMMANDS } from '../commands/table';
import type { RedisClient } from '../redis/client';
import { alreadyFlat, commandClassOf, commanderOf } from '../redis/command';

interface Sender {
  readonly options: { keyPrefix?: string; enableAutoPipelining?: boolean; showFriendlyErrorStack?: boolean };
  sendCommand(command: unknown): unknown;
}
type Method = (this: Sender, ...args: unknown[]) => unknown;

const byIoredisCopy = new WeakMap<object, Map<unknown, Method>>();

function isSimple(arg: unknown): boolean {
  return typeof arg === 'string' || typeof arg === 'number';
}

/**
 * Stand-ins for ioredis's methods, by the method. They make the same Command, but do not flatten arguments that
 * are flat, which takes ioredis about as long as routing the call takes keyshard.
 */
export function quickMethodsFor(client: RedisClient): ReadonlyMap<unknown, Method> {
  const commander = commanderOf(client);
  if (byIoredisCopy.has(commander)) return byIoredisCopy.get(commander)!;
  const [Command, methods] = [commandClassOf(client), new Map<unknown, Method>()];
  for (const name of Array.from(COMMANDS.keys(), (keyword) => keyword.toLowerCase())) {
    const usual = commander[name] as Method;
    // One that has been patched must still be called.
    if (!String(usual).includes('showFriendlyErrorStack')) continue;
    methods.set(usual, function (...args) {
      const { keyPrefix, enableAutoPipelining, showFriendlyErrorStack } = this.options;
      if (enableAutoPipelining || showFriendlyErrorStack || !args.every(isSimple)) {
        return usual.apply(this, args);
      }
      return this.sendCommand(new Command(name, alreadyFlat(args), { keyPrefix, replyEncoding: 'utf8' }));
    });
  }
  byIoredisCopy.set(commander, methods);
  return methods;
}
