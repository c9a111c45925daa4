import { onlyKnownOptions } from '../arguments';
import { rehearsalMs, type RehearsalOptions } from '../move/rehearsal/rehearse';
import { checkPaceOptions, type PaceOptions } from '../pacing/pacer';
import type { Progress } from '../protocol/progress-record';

export interface MigratorOptions extends PaceOptions, RehearsalOptions {
  /** Default 'migrations'. */
  dir?: string;
  /** The ledger's key. Default 'keyshard:migrations'; services that share a Redis each need their own. */
  ledger?: string;
  /** Record the present text of files that changed after they ran, instead of refusing to go on. */
  acceptEdits?: boolean;
  /** `down` passes over the migrations that cannot be reverted, and leaves them applied. */
  skipIrreversible?: boolean;
  onProgress?: (progress: Progress, key: string | Buffer) => void;
  /** How many keys a migration has changed so far. */
  onKeys?: (changed: number, migration: string) => void;
  onNotice?: (notice: string) => void;
}

export interface MaintainOptions {
  /** How long old copies are kept. Default: a day. */
  retentionMs?: number;
}

const OPTIONS = [
  'dir',
  'ledger',
  'acceptEdits',
  'skipIrreversible',
  'allowDirectCalls',
  'rehearseMs',
  'onKeys',
  'rate',
  'maxWaitMs',
  'signal',
  'onProgress',
  'onNotice',
];

export function checkMigratorOptions(options: MigratorOptions): void {
  onlyKnownOptions('Migrator', options, OPTIONS);
  checkPaceOptions(options);
  rehearsalMs(options);
}
