import type { Call } from '../../commands/command';
import { hasArity } from '../../commands/table';
import { traitsOf } from '../../commands/traits';
import type { Layout } from '../../layout/stored-key';
import type { Bytes } from '../../redis/bytes';
import type { CommandWords, Outgoing, Request } from '../../redis/transport';
import { needsThemTogether, Unsupported } from '../unsupported';
import type { Needs } from '../scripts/needs';
import type { ScriptCall } from '../scripts/script-call';

// What becomes of the commands of a transaction on sharded keys.

/** One command of the application's. */
export type Step<Raw> = { readonly request: Request<Raw> } & (
  | { readonly kind: 'as it is'; readonly sentAs?: Outgoing<Raw> }
  /** Its arguments are bad. Redis runs the rest of such a transaction. */
  | { readonly kind: 'failing'; readonly failure: Error }
  /** The library runs it. `keys` are all that it names, in scope or not. */
  | { readonly kind: 'in a script'; readonly call: Call; readonly args: Bytes[]; readonly keys: Bytes[] }
  /** It is a script of the user's, and is wrapped. */
  | {
      readonly kind: 'wrapped';
      readonly call: ScriptCall<Raw>;
      readonly needs: Needs;
      readonly keys: readonly Bytes[];
    }
  /** Its key has spread shards, and it becomes commands on single shards or on the fence. */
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
export function refusedAsSpread(name: string, layout: Layout, why: string): Error {
  return needsThemTogether(name, layout, why + NOTHING_APPLIED);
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
