import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { KeyFinder } from '../redis/command-keys';
import type { Connection } from '../redis/connection';
import { slotOf } from '../redis/slots';

/** What a server says of a command in COMMAND INFO. Places count from the command's name, or if negative from the end. */
type CommandInfo = [
  name: string,
  arity: unknown,
  flags: string[],
  firstKey: unknown,
  lastKey: unknown,
  keyStep: unknown,
  categories?: unknown,
  tips?: unknown,
  keySpecs?: unknown,
  subcommands?: unknown[],
];

interface Description {
  readonly keys: KeyFinder;
  /** The command can be guarded by a transaction: it acts the same inside one, and `keys` gives exactly its keys. */
  readonly fitsTransaction: boolean;
}

const ANY_ARGUMENT_MAY_BE_A_KEY: Description = { keys: (args) => [...args.keys()], fitsTransaction: false };

function describe([, , flags, firstKey, lastKey, keyStep, , , , subcommands]: CommandInfo): Description {
  if (flags.includes('movablekeys') || subcommands?.length) return ANY_ARGUMENT_MAY_BE_A_KEY;
  const first = Number(firstKey) - 1;
  const step = Math.max(1, Number(keyStep));
  const keys: KeyFinder = (args) => {
    if (first < 0) return [];
    const last = Number(lastKey) < 0 ? args.length + Number(lastKey) : Number(lastKey) - 1;
    return [...args.keys()].filter((at) => at >= first && at <= last && (at - first) % step === 0);
  };
  return { keys, fitsTransaction: !flags.includes('blocking') && !flags.includes('no_multi') };
}

/**
 * Where the keys are in commands that keyshard does not know: a module's, or a later server's. The server is asked,
 * and until it has said, any argument is taken for a key.
 */
export class UnknownCommands {
  private readonly described = new Map<Keyword, Description>();

  isDescribed(name: Keyword): boolean {
    return this.described.has(name);
  }

  descriptionOf(name: Keyword): Description {
    return this.described.get(name) ?? ANY_ARGUMENT_MAY_BE_A_KEY;
  }

  /**
   * Asks the node of `key` about a command, and never rejects. A failure is not remembered, since the proxy's next
   * client may have more rights.
   */
  async ask(connection: Connection, key: Bytes, name: Keyword): Promise<void> {
    const reply = await connection
      .send<(CommandInfo | null)[]>(slotOf(key), 'COMMAND', ['INFO', name])
      .catch(() => undefined);
    const info = reply?.[0];
    if (Array.isArray(info)) this.described.set(name, describe(info));
  }
}
