import type { Call } from '../../commands/command';
import { hasArity } from '../../commands/table';
import { traitsOf } from '../../commands/traits';
import { destination } from '../../layout/manifest';
import type { Layout } from '../../layout/stored-key';
import type { Bytes } from '../../redis/bytes';
import { commandLine } from '../../redis/quoting';
import type { CommandWords, Outgoing, Request } from '../../redis/transport';
import { Unsupported } from '../refusals';

// What becomes of the commands of a transaction on sharded keys.

/** One command of the application's. */
export type Step<Raw> = { readonly request: Request<Raw> } & (
  | { readonly kind: 'as it is' }
  /** Its arguments are bad. Redis runs the rest of such a transaction. */
  | { readonly kind: 'failing'; readonly failure: Error }
  /** The library runs it. `keys` are all that it names, in scope or not. */
  | { readonly kind: 'in a script'; readonly call: Call; readonly args: Bytes[]; readonly keys: Bytes[] }
  /** On spread shards it becomes commands on those. */
  | { readonly kind: 'staged'; readonly call: Call; readonly layout: Layout }
);

export type StepOf<Raw, Kind extends Step<Raw>['kind']> = Extract<Step<Raw>, { kind: Kind }>;

/** What is sent inside the MULTI for some steps. */
export interface Portion<Raw> {
  readonly steps: readonly Step<Raw>[];
  readonly commands: readonly Outgoing<Raw>[];
  /** Makes the steps' results from those of the commands, once the transaction has run. */
  resultsFrom(own: (Raw | Error)[]): (Raw | Error)[] | Promise<(Raw | Error)[]>;
}

export const NOTHING_APPLIED = ', so nothing was applied';

/** Whether it has the wrong number of arguments, for which Redis aborts the whole transaction. */
export function isMalformed({ name, args }: CommandWords): boolean {
  const { command } = traitsOf(name);
  return command !== undefined && !hasArity(command, args);
}

export function refused(name: string, key: Bytes, why: string): Error {
  return new Unsupported(name, key, why + NOTHING_APPLIED);
}

/** The error for a command that shards would take if they were together. */
export function refusedAsSpread(name: string, { key, manifest }: Layout, why: string): Error {
  const flags = `--shards ${destination(manifest)!.shards} --together`;
  const remedy = `Bring its shards together with \`${commandLine('split', key.name, flags)}\``;
  return new Unsupported(name, key.name, why + NOTHING_APPLIED, remedy);
}

/** Cuts `replies` into one list for each portion's commands. */
export function sharedOut<Reply>(
  replies: readonly Reply[],
  portions: readonly { commands: readonly unknown[] }[],
): Reply[][] {
  let end = 0;
  return portions.map(({ commands: { length } }) => {
    end += length;
    return replies.slice(end - length, end);
  });
}
