import nx from '@nx/eslint-plugin';
import typescript from 'typescript-eslint';

const may = (sourceTag, ...onlyDependOnLibsWithTags) => ({ sourceTag, onlyDependOnLibsWithTags });

export default typescript.config(
  { ignores: ['dist', 'tmp', '.nx'] },
  typescript.configs.recommended,
  {
    files: ['{apps,libs}/**/*.ts'],
    ignores: ['**/*.test.ts'],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      '@typescript-eslint/switch-exhaustiveness-check': ['error', { considerDefaultExhaustiveForUnions: true }],
    },
  },
  {
    files: ['{apps,libs,test}/**/*.ts'],
    // The one file that hands the bin's commands to the apps.
    ignores: ['apps/cli/src/services.ts'],
    plugins: { '@nx': nx },
    rules: {
      '@nx/enforce-module-boundaries': [
        'error',
        {
          // Commands load their libraries lazily, so that each starts fast.
          checkDynamicDependenciesExceptions: ['@walbus/*'],
          depConstraints: [
            { ...may('type:pure', 'type:pure'), bannedExternalImports: ['pg', 'kafkajs', '@nestjs/*'] },
            may('type:io', 'type:pure', 'type:io'),
            may('type:stack', 'type:pure', 'type:io'),
            { ...may('type:service', 'type:pure', 'type:io'), bannedExternalImports: ['kafkajs'] },
            { ...may('type:cli', 'type:pure', 'type:io', 'type:stack'), bannedExternalImports: ['kafkajs'] },
            may('type:test', 'type:pure', 'type:io', 'type:stack'),
          ],
        },
      ],
    },
  },
);
