import { parseArgs } from 'node:util';
import { type Deployment, startCluster, startStandalone } from '../test/support/deployment';
import { flashSaleScene } from './flash-sale-scene';
import { fullNodeScene } from './full-node-scene';
import { migrationScene } from './migration-scene';
import { FULL_SIZE } from './online-users';
import { splitScene } from './split-scene';

async function on(
  start: () => Promise<Deployment>,
  scene: (deployment: Deployment) => Promise<boolean>,
): Promise<void> {
  const deployment = await start();
  const isRight = await scene(deployment).finally(() => deployment.stop());
  if (!isRight) throw new Error('The scene did not end as it should.');
}

async function main(): Promise<void> {
  const { full } = parseArgs({ options: { full: { type: 'boolean' } } }).values;
  if (full) return on(startCluster, (deployment) => splitScene(deployment, FULL_SIZE));
  await on(startCluster, fullNodeScene);
  await on(startStandalone, (deployment) => splitScene(deployment, 300_000));
  await on(startStandalone, migrationScene);
  await on(startCluster, flashSaleScene);
}

main().catch((error: unknown) => {
  console.error(error);
  process.exit(1);
});
